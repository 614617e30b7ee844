# Run commands concurrently, and print each one's output in one piece. Source this file.

job_ids=()
job_titles=()
job_logs=()

# Usage: start_job TITLE LOG_DIRECTORY COMMAND...
start_job() {
  local log
  log=$(mktemp -p "$2" job.XXXXXX.log)
  echo "== Started: $1"
  # Bash starts a background command with SIGINT ignored, but the cancellation tests need it.
  env --default-signal=INT "${@:3}" > "$log" 2>&1 &
  job_ids+=($!)
  job_titles+=("$1")
  job_logs+=("$log")
}

# Wait for every job and print its output. Return 1 if any job failed.
wait_for_jobs() {
  local index outcome status=0
  for index in "${!job_ids[@]}"; do
    if wait "${job_ids[index]}"; then
      outcome=Passed
    else
      outcome=FAILED
      status=1
    fi
    echo "== Output: ${job_titles[index]}"
    cat "${job_logs[index]}"
    echo "== $outcome: ${job_titles[index]}"
  done
  job_ids=()
  job_titles=()
  job_logs=()
  return $status
}
