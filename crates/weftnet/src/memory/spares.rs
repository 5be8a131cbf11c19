//! Memory that is kept for reuse. Filling fresh pages takes ten times as long as filling ones that are mapped already.

use std::collections::BTreeMap;

struct Shelf<T> {
    /// The last is taken first, while it is still in the processor's cache.
    items: Vec<T>,
    /// The fewest that it has had since the last trim, or `None` if nobody has asked for one since.
    fewest: Option<usize>,
    /// The most that it has had since the last trim.
    most: usize,
}

/// Buffers by their size.
pub struct Spares<T> {
    shelves: BTreeMap<usize, Shelf<T>>,
    bytes: usize,
}

impl<T> Default for Spares<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Spares<T> {
    pub const fn new() -> Self {
        Self { shelves: BTreeMap::new(), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The largest size that is kept, or has been asked for lately.
    pub fn largest(&self) -> usize {
        self.shelves.last_key_value().map_or(0, |(size, _)| *size)
    }

    fn shelf(&mut self, size: usize) -> &mut Shelf<T> {
        self.shelves.entry(size).or_insert(Shelf { items: Vec::new(), fewest: None, most: 0 })
    }

    pub fn take(&mut self, size: usize) -> Option<T> {
        self.take_chosen(size, |items| items.len().checked_sub(1))
    }

    /// `choose` is given the buffers of this size, oldest first, and returns the index of the buffer to take.
    pub fn take_chosen(&mut self, size: usize, choose: impl FnOnce(&[T]) -> Option<usize>) -> Option<T> {
        let Shelf { items, fewest, .. } = self.shelf(size);
        let item = choose(items).map(|index| items.remove(index));
        *fewest = Some(fewest.unwrap_or(usize::MAX).min(items.len()));
        item.inspect(|_| self.bytes -= size)
    }

    pub fn put(&mut self, size: usize, item: T) {
        self.bytes += size;
        let shelf = self.shelf(size);
        shelf.items.push(item);
        shelf.most = shelf.most.max(shelf.items.len());
    }

    /// How many buffers of this size have lately been spare at once. About so many are filled between two uses of one buffer.
    pub fn in_rotation(&mut self, size: usize) -> usize {
        self.shelf(size).most
    }

    /// Gives up those that have not been needed since the last call. The caller frees them, with no lock held.
    #[must_use]
    pub fn trim(&mut self) -> Vec<T> {
        let mut unneeded = Vec::new();
        self.shelves.retain(|size, Shelf { items, fewest, most }| {
            let count = fewest.unwrap_or(items.len());
            self.bytes -= count * size;
            unneeded.extend(items.drain(..count));
            *most = items.len();
            fewest.take().is_some()
        });
        unneeded
    }
}
