//! What `cargo xtask dist` makes, installed on real kubelets as `docs/install.md` describes.

mod cgroups;
mod chart;
mod cluster;
mod footprint;
mod install;
mod machine;
mod manual;
mod migration;
mod monitoring;
mod package;
mod plugin;
mod traffic;
mod values;
