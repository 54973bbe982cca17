"""What came with a finding: the signals that set its onsets apart from healthy steps."""
