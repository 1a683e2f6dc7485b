//! The node's devices, addresses, routes and rules as netlink gives them, for a bug report.

use std::fmt::Debug;

use anyhow::Result;
use futures_util::{Stream, TryStreamExt};
use rtnetlink::packet_route::route::RouteMessage;

use super::{rules, topology};

/// Files with a line for each object.
pub async fn network_listings() -> Vec<(&'static str, Result<String>)> {
    let netlink = match topology::connect() {
        Ok(netlink) => netlink,
        Err(error) => return vec![("network", Err(error))],
    };
    let rules = [
        rules::list(&netlink, false).await,
        rules::list(&netlink, true).await,
    ];
    vec![
        ("links.txt", lines(netlink.link().get().execute()).await),
        (
            "addresses.txt",
            lines(netlink.address().get().execute()).await,
        ),
        (
            "routes.txt",
            lines(netlink.route().get(RouteMessage::default()).execute()).await,
        ),
        ("rules.txt", Ok(rules.iter().flatten().map(line).collect())),
    ]
}

fn line(object: impl Debug) -> String {
    format!("{object:?}\n")
}

async fn lines(
    objects: impl Stream<Item = Result<impl Debug, rtnetlink::Error>>,
) -> Result<String> {
    Ok(objects.map_ok(line).try_collect::<Vec<_>>().await?.concat())
}
