"""What the layers, optimisers and containers of both front ends share above the ops."""
