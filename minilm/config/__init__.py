"""Settings as a user gives them (`Config`), and as a run uses them (`Spec`). Nothing here needs torch."""
