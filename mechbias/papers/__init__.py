"""What exists to reproduce the two papers: their analyses, baselines, tables and the shortlisting study."""
