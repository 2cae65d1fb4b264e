"""From files to a folder with an answer and a report: what `crl params`, `mixing` and `apply` do."""
