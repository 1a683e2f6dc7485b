//! What can go wrong around the agent, while traffic flows.

mod admin;
mod allocation;
mod apiserver;
mod bad_input;
mod capacity;
mod contract;
mod credentials;
mod events;
mod fake_apiserver;
mod floods;
mod flow_tables;
mod host_link;
mod kernel;
mod listeners;
mod manifests;
mod restarts;
mod second_agent;
mod snapshot;
mod tampering;
mod traffic;
mod uninstall;
mod watches;
mod world;

/// The choices of the random tests. `LAB_SEED` picks other ones.
fn seeded() -> fastrand::Rng {
    let seed = std::env::var("LAB_SEED").map_or(1, |seed| seed.parse().expect("a numeric seed"));
    println!("LAB_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}
