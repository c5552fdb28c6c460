"""What users ask. Each question requests trials and turns their records into a result."""
