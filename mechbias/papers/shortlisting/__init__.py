"""The audit paper's shortlisting study, and the augmented encoder that it compares with."""
