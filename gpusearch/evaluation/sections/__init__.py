"""The parts of the report. Each yields blocks of HTML, and says so if it has nothing to show."""
