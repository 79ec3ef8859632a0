"""What both front ends' tensors are made of: storage, views, the tape and the thread's context."""
