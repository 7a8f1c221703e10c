"""What a worker does with a JSON schema, for `json_schema.py`.

normal_form   any draft of the standard becomes one
validator     checks a whole answer against that
rule          finds the tightest schema that llguidance compiles, with:
  relax         the walk through a schema
  keywords      what a mask can do for the keywords of one type
  logic         which schemas contradict each other, and a schema's opposite
  patterns      regular expressions
"""
