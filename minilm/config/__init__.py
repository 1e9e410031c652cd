"""From flags, YAML or keywords (`Config`) to what a run does (`Spec`). Nothing here needs torch."""
