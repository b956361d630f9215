"""What users call: functions, methods, operators, and exchange with other libraries."""
