//! Holdfast's node agent.
//!
//! Data flows one way, `source → model → routing → datapath`. Health is a second input to routing,
//! fed by probes and by the datapath. [`reconciler`] joins them and makes every decision, and
//! [`agent`] is the shell of I/O around it.

mod aftermath;
mod agent;
mod allocation;
mod announce;
mod cli;
mod datapath;
mod doctor;
mod events;
mod health;
mod model;
mod netlink;
mod peers;
mod problem;
mod reconciler;
mod routing;
mod serve;
mod source;
mod surroundings;
mod view;

fn main() -> std::process::ExitCode {
    // A task that has died must not leave an agent that only looks alive. The kernel forwards on
    // until it is restarted.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    keep_to_built_in_resolvers();
    cli::main()
}

/// A static glibc would load the modules that the node's `nsswitch.conf` names, which were built
/// for another version.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn keep_to_built_in_resolvers() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // SAFETY: both are C strings, and no other thread has started.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
