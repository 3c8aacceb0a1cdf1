"""The terms of the fitted edit's loss, a file each: its batches, its loss, its weight and the reason for it."""
