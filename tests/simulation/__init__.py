"""The scheduler and the job lifecycle, among fake workers and stores, on a fake clock."""
