use std::collections::VecDeque;

use slab::Slab;

use crate::{Error, ErrorKind, Result};

const INDEX_BITS: u32 = 20;
const GENERATIONS: u64 = 1 << 28;

/// Names an entry of a [`Table`], and never a later one in its place.
///
/// It is 48 bits wide. It is not zero, fits a JavaScript number, and leaves room in a completion's context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub u64);

impl Id {
    /// Its place in its table. Places are reused, and stay low.
    pub fn index(self) -> usize {
        (self.0 & ((1 << INDEX_BITS) - 1)) as usize
    }
}

/// Ids are our own numbers, so no peer can choose them to collide.
pub type IdMap<T> = rustc_hash::FxHashMap<Id, T>;

/// A slab whose keys are checked by generation.
#[derive(Debug)]
pub struct Table<T> {
    entries: Slab<(Id, T)>,
    generation: u64,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: Slab::new(), generation: 0 }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn insert_with(&mut self, make: impl FnOnce(Id) -> Result<T>) -> Result<Id> {
        let index = self.entries.vacant_key() as u64;
        if index >> INDEX_BITS != 0 {
            return Err(Error::new(ErrorKind::OutOfMemory, "a manager holds at most 1048576 connections"));
        }
        self.generation = self.generation % (GENERATIONS - 1) + 1;
        let id = Id(self.generation << INDEX_BITS | index);
        self.entries.insert((id, make(id)?));
        Ok(id)
    }

    pub fn get(&self, id: Id) -> Option<&T> {
        self.entries.get(id.index()).filter(|entry| entry.0 == id).map(|entry| &entry.1)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.entries.get_mut(id.index()).filter(|entry| entry.0 == id).map(|entry| &mut entry.1)
    }

    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        Some(self.entries.remove(id.index()).1)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id, &mut T)> {
        self.entries.iter_mut().map(|(_, (id, value))| (*id, value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.entries.iter().map(|(_, (id, value))| (*id, value))
    }
}

/// `VecDeque::pop_front_if` needs a newer Rust than this crate does.
#[inline]
pub fn pop_front_if<T>(queue: &mut VecDeque<T>, is_taken: impl FnOnce(&T) -> bool) -> Option<T> {
    if is_taken(queue.front()?) { queue.pop_front() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_id_misses_the_entry_that_took_its_place() {
        let mut table = Table::default();
        let old = table.insert_with(|_| Ok("old")).unwrap();
        table.remove(old);
        let new = table.insert_with(|_| Ok("new")).unwrap();
        assert_eq!(old.index(), new.index());
        assert_eq!((table.get(old), table.get(new)), (None, Some(&"new")));
    }
}
