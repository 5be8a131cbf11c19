use std::collections::VecDeque;

use crate::table::Id;

/// A queue of ids from one table, in which each stands at most once.
#[derive(Default)]
pub struct Worklist {
    /// It may also hold ids that have been removed.
    order: VecDeque<Id>,
    /// By the id's place in its table.
    listed: Vec<Option<Id>>,
    len: usize,
}

impl Worklist {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn contains(&self, id: Id) -> bool {
        self.listed.get(id.index()) == Some(&Some(id))
    }

    /// An id that is listed keeps its place. One whose table entry has been reused gives way.
    pub fn push(&mut self, id: Id) {
        if self.contains(id) {
            return;
        }
        if self.listed.len() <= id.index() {
            self.listed.resize(id.index() + 1, None);
        }
        let replaced = self.listed[id.index()].replace(id);
        self.len += usize::from(replaced.is_none());
        self.order.push_back(id);
    }

    pub fn remove(&mut self, id: Id) {
        if !self.contains(id) {
            return;
        }
        self.listed[id.index()] = None;
        self.len -= 1;
        if self.len == 0 {
            self.order.clear();
        }
    }

    /// Takes the oldest.
    pub fn pop(&mut self) -> Option<Id> {
        self.pop_with(VecDeque::pop_front)
    }

    pub fn pop_newest(&mut self) -> Option<Id> {
        self.pop_with(VecDeque::pop_back)
    }

    fn pop_with(&mut self, next: impl Fn(&mut VecDeque<Id>) -> Option<Id>) -> Option<Id> {
        loop {
            let id = next(&mut self.order)?;
            if self.contains(id) {
                self.remove(id);
                return Some(id);
            }
        }
    }

    /// Its id, if it has exactly one.
    pub fn only(&self) -> Option<Id> {
        if self.len == 1 { self.order.iter().copied().find(|id| self.contains(*id)) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::Table;

    #[test]
    fn each_id_comes_out_once_in_order_and_a_reused_place_counts_once() {
        let (mut table, mut list) = (Table::default(), Worklist::default());
        let [a, b, c] = [(); 3].map(|()| table.insert_with(|_| Ok(())).unwrap());
        [a, b, a, c].into_iter().for_each(|id| list.push(id));
        list.remove(b);
        table.remove(c);
        let after_c = table.insert_with(|_| Ok(())).unwrap();
        list.push(after_c);
        assert_eq!((list.len(), list.only(), list.pop()), (2, None, Some(a)));
        assert_eq!((list.only(), list.pop(), list.pop()), (Some(after_c), Some(after_c), None));
    }
}
