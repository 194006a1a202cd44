"""What every report is made of: pages, plots, tables, words for numbers, and its folder."""
