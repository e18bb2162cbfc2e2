"""Who runs where, and when: workers, their health and slots, and the queues. No I/O."""
