"""RENet's modules, with cross scaled attention (CSA) and cross aligned attention (CAA)."""
