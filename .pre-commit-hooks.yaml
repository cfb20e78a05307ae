- id: commsan-check
  name: commsan check
  description: Lint the scripts and configs that launch distributed PyTorch jobs.
  # Only their contents tell a job's YAML, JSON and TOML from any other, so commsan does the choosing.
  entry: commsan check --skip-unrelated
  language: python
  types: [text]
  exclude_types: [python, markdown, c, c++]
  # A config is judged together with the script that names it.
  require_serial: true
  # Warnings do not fail the hook, and pre-commit would hide them.
  verbose: true
