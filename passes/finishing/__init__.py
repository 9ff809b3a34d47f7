"""The passes that settle what is left to decide once a program is planned, so that the printer only spells."""
