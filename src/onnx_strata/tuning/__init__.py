"""`--tune`: searches for schedules by measuring them where they run, within the whole model."""
