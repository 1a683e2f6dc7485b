//! What the last release promised: that its state opens whole, and that its interface stays.

mod interface;
mod migration;
mod world;
