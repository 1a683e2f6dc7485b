//! Whole clusters, with a real control plane.

mod lab;
mod story;
