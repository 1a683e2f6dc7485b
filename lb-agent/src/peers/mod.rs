//! How the agents on one segment know each other, without an apiserver.

mod options;
mod segment;

pub use self::options::Options;
