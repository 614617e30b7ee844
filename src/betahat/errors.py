"""The exception and warning types."""


class InputError(ValueError):
    """The data or an argument has an invalid value."""


class InputTypeError(TypeError):
    """The data or an argument has an unsupported type."""


class UnknownKeyError(InputError, KeyError):
    """A result was indexed by a term or key that it does not have."""

    __str__ = InputError.__str__


class UnavailableAttributeError(InputError, AttributeError):
    """A result lacks an attribute for a reason that the message gives. `hasattr` returns False."""


class AliasedWarning(UserWarning):
    """A column is a linear combination of the preceding columns, so its coefficient is NaN."""


class IndefiniteWarning(UserWarning):
    """A two-way clustered covariance had negative eigenvalues, which were set to 0."""


class LevelSpellingWarning(UserWarning):
    """Levels of a key differ only in case, white space or Unicode form, and were not merged."""


class ShortWindowWarning(UserWarning):
    """Many windows have too few observations, because of missing values or a short halflife."""
