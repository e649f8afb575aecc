"""ROS 2: conversions that need no ROS, and the node that does."""
