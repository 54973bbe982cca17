"""The process-wide part of recording: joining a run, crashes, the console and provenance."""
