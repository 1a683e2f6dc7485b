//! The node's routing rules, and ours among them, which leads the node's packets to the host link.

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle, IpVersion,
    packet_route::{
        AddressFamily,
        rule::{RuleAction, RuleAttribute, RuleHeader, RuleMessage},
    },
};

use super::host_link::{PROTOCOL, TABLE, ignoring};

pub async fn any_selects_by_source(netlink: &Handle) -> bool {
    let rules = [list(netlink, false).await, list(netlink, true).await];
    rules.iter().flatten().any(|rule| rule.header.src_len > 0)
}

/// Puts our rule just ahead of all others, apart from those of priority 0.
///
/// No fixed priority would do. A rule that is added without one, as wg-quick's are, goes ahead of
/// the first; and a priority near 0 would leave such rules no room to keep their order.
pub async fn place(netlink: &Handle, is_v6: bool) -> Result<()> {
    let (ours, others): (Vec<_>, Vec<_>) =
        list(netlink, is_v6).await.into_iter().partition(is_ours);
    let ahead = others
        .iter()
        .filter_map(|rule| priority(rule).checked_sub(1));
    let wanted = ahead.min().unwrap_or_default();

    let mut request = netlink.rule().add();
    *request.message_mut() = rule(is_v6, wanted);
    ignoring(libc::EEXIST, request.execute().await).context("cannot add the routing rule")?;
    for old in ours.iter().map(priority).filter(|&old| old != wanted) {
        delete(netlink, rule(is_v6, old)).await?;
    }
    Ok(())
}

pub async fn remove(netlink: &Handle, is_v6: bool) -> Result<()> {
    for old in list(netlink, is_v6).await.into_iter().filter(is_ours) {
        delete(netlink, rule(is_v6, priority(&old))).await?;
    }
    Ok(())
}

async fn delete(netlink: &Handle, rule: RuleMessage) -> Result<()> {
    let deleted = netlink.rule().del(rule).execute().await;
    ignoring(libc::ENOENT, deleted).context("cannot remove the routing rule")
}

/// A kernel that has no rules in a family fails the request.
pub async fn list(netlink: &Handle, is_v6: bool) -> Vec<RuleMessage> {
    let mut request = (netlink.rule()).get(if is_v6 { IpVersion::V6 } else { IpVersion::V4 });
    // Strict checking allows nothing but the family in this header.
    let header = &mut request.message_mut().header;
    *header = RuleHeader {
        family: header.family,
        ..RuleHeader::default()
    };
    request.execute().try_collect().await.unwrap_or_default()
}

fn is_ours(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Table(TABLE))
}

fn priority(rule: &RuleMessage) -> u32 {
    let found = rule
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            RuleAttribute::Priority(priority) => Some(*priority),
            _ => None,
        });
    found.unwrap_or(0)
}

fn rule(is_v6: bool, priority: u32) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = if is_v6 {
        AddressFamily::Inet6
    } else {
        AddressFamily::Inet
    };
    rule.header.action = RuleAction::ToTable;
    rule.attributes = vec![
        RuleAttribute::Iifname("lo".to_owned()),
        RuleAttribute::Priority(priority),
        RuleAttribute::Table(TABLE),
        RuleAttribute::Protocol(PROTOCOL),
    ];
    rule
}
