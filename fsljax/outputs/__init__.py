"""The files that predictions are written to: CSV, contact sheets and sorted directories."""
