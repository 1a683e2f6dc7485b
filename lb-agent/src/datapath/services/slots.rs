//! Laying a frontend's backends out in slots, moving as few as possible from those that they have.

use foldhash::HashSet;
use lb_common::Backend;

pub struct Layout<'a> {
    old: &'a [Backend],
    /// The slots whose backends leave. Sorted, as are the newcomers.
    holes: Vec<usize>,
    newcomers: Vec<Backend>,
}

impl<'a> Layout<'a> {
    /// The frontend is to have the backends `wanted`, and those of `old` that stay.
    pub fn new(old: &'a [Backend], stays: impl Fn(&Backend) -> bool, wanted: &[Backend]) -> Self {
        let mut unplaced: HashSet<_> = wanted.iter().collect();
        // A crash in mid-move can leave a backend in two slots, of which it keeps the first.
        let is_hole = |&slot: &usize| !stays(&old[slot]) && !unplaced.remove(&old[slot]);
        let holes = (0..old.len()).filter(is_hole).collect();
        let mut newcomers: Vec<_> = unplaced.into_iter().copied().collect();
        newcomers.sort_unstable();
        Self {
            old,
            holes,
            newcomers,
        }
    }

    pub fn wanted(&self) -> usize {
        self.old.len() - self.holes.len() + self.newcomers.len()
    }

    /// Uses `count` slots, which is at most [`Self::wanted`]. The backends of later slots fill the
    /// holes, and then the newcomers do. Also returns the numbers of the slots that change.
    pub fn fill(self, count: usize) -> (Box<[Backend]>, Vec<usize>) {
        let displaced = (count..self.old.len())
            .filter(|slot| self.holes.binary_search(slot).is_err())
            .map(|slot| self.old[slot]);
        let mut fillers = displaced.chain(self.newcomers);
        let mut slots = Vec::with_capacity(count);
        slots.extend_from_slice(&self.old[..count.min(self.old.len())]);
        let holes = self.holes.iter().take_while(|&&slot| slot < count);
        for (&slot, filler) in holes.clone().zip(&mut fillers) {
            slots[slot] = filler;
        }
        slots.extend(fillers.take(count - slots.len()));
        let resized = count.min(self.old.len())..count.max(self.old.len());
        (slots.into(), holes.copied().chain(resized).collect())
    }
}
