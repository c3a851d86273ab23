// C++ knows bool.
