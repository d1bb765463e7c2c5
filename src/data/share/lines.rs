//! The leader's lines: who reads from whom.
//!
//! A node waits only for those that came before it, so no wait runs in a circle. Each normally serves
//! one other, so no link carries more than a copy.

use std::collections::HashMap;

use super::messages::{Card, LineId, Place};

/// How far up the line a node's suppliers stand. The last gets past a bad rack.
pub const DISTANCES: [usize; 3] = [1, 2, 8];
const MOST_HOLDERS: usize = 3;
const MOST_COMPLAINTS: usize = 2;

#[derive(Default)]
pub struct Lines(HashMap<LineId, Line>);

#[derive(Default)]
struct Line {
    /// In the order in which they came, each with what it was last told.
    fetching: Vec<(Card, Option<Place>)>,
    /// Those that have been complained of. They stand last, so that nobody has to read past them:
    /// the node before would then send two copies, each at half the speed.
    passed_over: Vec<usize>,
    /// Each node complains only so often, as the fault may be its own.
    complaints: Vec<usize>,
    /// Those that only hold bytes, the latest last.
    holding: Vec<Card>,
}

/// For which node, in which line.
pub type News = Vec<(usize, LineId, Place)>;

impl Lines {
    pub fn stand(&mut self, id: LineId, card: Card, is_fetching: bool) -> News {
        let line = self.0.entry(id).or_default();
        line.remove(card.node);
        match is_fetching {
            true => line.fetching.push((card, None)),
            false => line.holding.push(card),
        }
        line.news(id)
    }

    pub fn complain(&mut self, id: LineId, from: usize, of: usize) -> News {
        let Some(line) = self.0.get_mut(&id) else { return News::new() };
        let so_far = line.complaints.iter().filter(|&&node| node == from).count();
        if so_far < MOST_COMPLAINTS && !line.passed_over.contains(&of) {
            line.complaints.push(from);
            line.passed_over.push(of);
        }
        line.news(id)
    }

    pub fn leave(&mut self, node: usize) -> News {
        let each = |(&id, line): (&LineId, &mut Line)| {
            line.remove(node);
            // What comes back under its id is another node.
            line.passed_over.retain(|&other| other != node);
            line.news(id)
        };
        self.0.iter_mut().flat_map(each).collect()
    }
}

impl Line {
    fn remove(&mut self, node: usize) {
        self.fetching.retain(|(card, _)| card.node != node);
        self.holding.retain(|card| card.node != node);
    }

    fn news(&mut self, id: LineId) -> News {
        let is_passed_over = |card: &Card| self.passed_over.contains(&card.node);
        self.fetching.sort_by_key(|(card, _)| is_passed_over(card));
        self.holding.sort_by_key(|card| !is_passed_over(card));
        let mut news = News::new();
        for index in 0..self.fetching.len() {
            let told = self.fetching[index].1.as_ref();
            let fetching = index.min(DISTANCES.len());
            let is_known = |told: &Place| {
                told.fetching == fetching
                    && told
                        .suppliers
                        .iter()
                        .map(|card| card.node)
                        .eq(self.suppliers(index).map(|card| card.node))
            };
            if !told.is_some_and(is_known) {
                let place = Place { suppliers: self.suppliers(index).cloned().collect(), fetching };
                let (card, told) = &mut self.fetching[index];
                news.push((card.node, id, told.insert(place).clone()));
            }
        }
        news
    }

    fn suppliers(&self, index: usize) -> impl Iterator<Item = &Card> {
        let ahead = DISTANCES.iter().take(index).map(move |&by| index.saturating_sub(by));
        let holders = if index < DISTANCES.len() { MOST_HOLDERS } else { 0 };
        ahead.map(|at| &self.fetching[at].0).chain(self.holding.iter().rev().take(holders))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stand(lines: &mut Lines, node: usize, is_fetching: bool) -> Vec<(usize, Vec<usize>)> {
        let (name, tls_key, password) = Default::default();
        let card = Card { node, name, address: ([0; 4], 0).into(), tls_key, password };
        nodes(lines.stand(1, card, is_fetching))
    }

    fn nodes(news: News) -> Vec<(usize, Vec<usize>)> {
        let suppliers = |place: Place| place.suppliers.iter().map(|card| card.node).collect();
        news.into_iter().map(|(node, _, place)| (node, suppliers(place))).collect()
    }

    #[test]
    fn a_node_reads_from_those_before_it_and_hears_only_of_changes() {
        let lines = &mut Lines::default();
        assert_eq!(stand(lines, 0, true), [(0, vec![])]);
        assert_eq!(stand(lines, 1, true), [(1, vec![0])]);
        assert_eq!(stand(lines, 2, true), [(2, vec![1, 0])]);
        assert_eq!(stand(lines, 3, true), [(3, vec![2, 1, 0])]);
        assert_eq!(stand(lines, 4, true), [(4, vec![3, 2, 0])]);
        assert_eq!(nodes(lines.leave(3)), [(4, vec![2, 1, 0])]);
        assert_eq!(stand(lines, 4, false), [(0, vec![4]), (1, vec![0, 4]), (2, vec![1, 0, 4])]);
        assert_eq!(nodes(lines.complain(1, 2, 1)), [(2, vec![0, 4]), (1, vec![2, 0, 4])]);
    }
}
