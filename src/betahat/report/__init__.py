"""Rendering of tables as plain text, Markdown, HTML and LaTeX."""
