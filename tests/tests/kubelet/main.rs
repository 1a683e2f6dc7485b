//! What `cargo xtask dist` makes, installed on real kubelets as `docs/install.md` describes.

mod cgroups;
mod chart;
mod cluster;
mod footprint;
mod install;
mod machine;
mod migration;
mod monitoring;
mod package;
mod traffic;
mod values;
