//! How many entries each map has.
//!
//! An empty hash map takes 16 bytes for each entry that it could hold, and an audit walks them all.
//! So a hash map starts small, and is replaced by a larger one until it has reached its limit.

use lb_common::{
    maps::{Kind, Size, Spec, Writer},
    young::{MAX_FLOWS, REPLY_LINES_PER_BUCKET, WAYS},
};

use crate::datapath::options::Options;

const MAX_INTERFACES: u32 = 16_384;
/// Each CPU takes this many free entries of an LRU map for itself, evicting others to get them.
const LRU_ENTRIES_PER_CPU: u32 = 128;

/// The most entries that a map may have under these flags.
pub fn limit(spec: &Spec, options: &Options, cpus: u32) -> u32 {
    let buckets = (options.max_recent_flows.min(MAX_FLOWS)).div_ceil(WAYS as u32);
    let entries = match spec.size {
        Size::Fixed(entries) => entries as u32,
        Size::Interfaces => MAX_INTERFACES,
        Size::Frontends => options.max_frontends,
        Size::MeteredFrontends if options.service_metrics => options.max_frontends,
        Size::MeteredFrontends | Size::Retired => 1,
        Size::Backends => options.max_backends,
        Size::SourceRanges => options.max_source_ranges,
        Size::FlowEntries => 2 * options.max_flows,
        Size::Buckets => buckets,
        Size::ReplyLines => buckets * REPLY_LINES_PER_BUCKET,
        Size::Affinities => options.max_affinities,
        Size::Handoffs => options.max_handoffs,
        Size::Sockets => options.max_sockets,
    };
    match spec.kind {
        Kind::Lru | Kind::FixedLru => entries + LRU_ENTRIES_PER_CPU * cpus,
        _ => entries,
    }
}

/// The size for a map that holds `entries`.
pub fn fitting(spec: &Spec, limit: u32, entries: usize) -> u32 {
    // The programs cannot wait for a map to grow, so theirs keep much more room.
    let (smallest, step, headroom) = match (spec.kind, spec.writer) {
        (Kind::Hash, Writer::Agent) => (1 << 12, 8, 1),
        (Kind::Hash, _) => (1 << 17, 4, 4),
        // An LRU map takes all its memory at once, so this one grows only when it comes into use.
        _ if spec.size == Size::Handoffs => return 1,
        _ => return limit,
    };
    let mut size: u64 = smallest;
    while size <= headroom * entries as u64 {
        size *= step;
    }
    size.min(limit.into()) as u32
}

#[cfg(test)]
mod tests {
    use lb_common::maps::{AFFINITY, ALL, BACKENDS, FLOWS4};

    use super::*;

    #[test]
    fn an_lru_holds_what_its_flag_says_when_every_cpu_has_taken_its_share() {
        let options = Options::from_flags(&["--max-affinities=1000"]);
        assert_eq!(limit(AFFINITY.spec, &options, 192), 1000 + 192 * 128);
        let lrus = ALL
            .iter()
            .filter(|spec| matches!(spec.kind, Kind::Lru | Kind::FixedLru));
        for spec in lrus {
            assert!(limit(spec, &options, 512) > 512 * 128, "{}", spec.name);
        }
    }

    #[test]
    fn hash_maps_grow_with_their_entries_up_to_the_limit() {
        let backends = |entries| fitting(BACKENDS.spec, 100_000, entries);
        assert_eq!(
            [0, 4095, 4096, 32_768].map(backends),
            [4096, 4096, 32_768, 100_000]
        );
        let flows = |entries| fitting(FLOWS4.spec, 1 << 20, entries);
        assert_eq!(
            [32_767, 32_768, 1 << 20].map(flows),
            [1 << 17, 1 << 19, 1 << 20]
        );
        assert_eq!(fitting(FLOWS4.spec, 32, 0), 32);
    }
}
