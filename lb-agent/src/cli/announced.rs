//! The tables of announced addresses, which `status` and `explain` share.

use super::output::{Table, age, list, or_dash};
use crate::view::{AnnouncedAddress, Takeover};

pub fn fill(addresses: &[AnnouncedAddress], table: &mut Table) {
    if !addresses.is_empty() {
        table.heading(&["ANNOUNCED", "SERVICES", "HOLDER", "FOR", "WHY"]);
    }
    for address in addresses {
        table.row(&[
            &address.address,
            &list(&address.services),
            &list(address.holder.iter().chain(&address.rival)),
            &or_dash(address.seconds_held.map(age)),
            &address.why,
        ]);
    }
}

pub fn fill_takeovers(takeovers: &[Takeover], table: &mut Table) {
    if !takeovers.is_empty() {
        table.heading(&["TAKEN OVER", "FROM", "AGO", "REASON"]);
    }
    for takeover in takeovers {
        table.row(&[
            &takeover.address,
            &or_dash(takeover.from.as_ref()),
            &age(takeover.seconds_ago),
            &<&str>::from(takeover.reason),
        ]);
    }
}
