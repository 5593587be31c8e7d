"""On-policy distillation: the student plays, and its loss gains the reverse KL to a teacher at the tokens it wrote."""
