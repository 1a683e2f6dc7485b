//! Holdfast's node agent.
//!
//! Data flows one way, `source → model → routing → datapath`. Health is a second input to routing,
//! fed by probes and by the datapath. [`reconciler`] joins them and makes every decision, and
//! [`agent`] is the shell of I/O around it.

mod agent;
mod cli;
mod datapath;
mod doctor;
mod health;
mod model;
mod problem;
mod reconciler;
mod routing;
mod serve;
mod source;
mod view;

fn main() -> std::process::ExitCode {
    // A task that has died must not leave an agent that only looks alive. The kernel forwards on
    // until it is restarted.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    cli::main()
}
