//! Joins thousands of nodes, and counts what each is sent.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::network::as_received;
use super::world::{Local, World, member, registration};
use crate::base::cluster::Role;
use crate::gang::protocol::action::{Action, Event, Order, Report};
use crate::gang::protocol::endpoint::Endpoint;
use crate::gang::protocol::ids::{LinkId, NodeId};
use crate::gang::protocol::membership::Join;
use crate::gang::protocol::message::{Login, encode};
use crate::gang::protocol::rules::{Elastic, Rules, TICK};

/// The nodes arrive over this many ticks.
const JOIN_TICKS: usize = 16;

struct Traffic {
    roster: usize,
    /// The most that any node received, and sent.
    down: usize,
    up: usize,
}

fn join(size: usize, is_elastic: bool) -> Traffic {
    let members = Vec::from_iter((0..size).map(|node| member(node, Role::Worker, node as u32)));
    let last_call = Duration::from_secs(30);
    let rules = Rc::new(Rules {
        listed: (0..if is_elastic { 1 } else { size }).map(NodeId).zip(members.clone()).collect(),
        hub: NodeId(0),
        elastic: is_elastic.then_some(Elastic {
            min: size / 2,
            max: size,
            is_open: true,
            last_call,
        }),
        ..(*World::new(0).rules).clone()
    });
    let (mut now, mut endpoints) = (Instant::now(), Vec::<Endpoint>::new());
    let (mut down, mut up, mut rosters) = (vec![0; size], vec![0; size], Vec::new());
    let mut events = VecDeque::new();
    for _ in 0..JOIN_TICKS {
        for (node, member) in
            members.iter().enumerate().skip(endpoints.len()).take(size / JOIN_TICKS)
        {
            let me = registration(node, member.clone());
            endpoints.push(Endpoint::new(now, rules.clone(), me, Rc::new(Local::default())));
            events.push_back((node, Event::Report(Report::Prepared(Login::default()))));
        }
        events.extend((0..endpoints.len()).map(|node| (node, Event::Tick)));
        while let Some((node, event)) = events.pop_front() {
            endpoints[node].handle(now, event);
            for action in std::mem::take(&mut endpoints[node].actions) {
                match action {
                    Action::Dial(past) => {
                        let link = LinkId { node: NodeId(node), serial: 1 };
                        let registration = registration(node, members[node].clone());
                        assert_eq!(endpoints[0].obstacle_to(link.node), None);
                        up[node] += encode(&registration).len();
                        let join = Box::new(Join { registration, past, reached_at: None });
                        events.push_front((node, Event::Admitted(link, None)));
                        events.push_front((0, Event::Joined(link, join)));
                    }
                    Action::SendUp(id, frame) => {
                        up[node] += encode(&frame).len();
                        events.push_back((0, Event::FromFollower(id, as_received(&frame))));
                    }
                    Action::SendDown(ids, frame) => {
                        let bytes = encode(&frame).len();
                        for id in ids {
                            down[id.link.node.0] += bytes;
                            events.push_back((
                                id.link.node.0,
                                Event::FromHub(id, as_received(&frame)),
                            ));
                        }
                    }
                    Action::Order(Order::Launch { members, .. }) => rosters.push(members),
                    _ => {}
                }
            }
        }
        now += TICK;
    }
    assert_eq!((rosters.len(), rosters[0].len()), (size, size), "not every node was started");
    let most = |bytes: Vec<usize>| bytes.into_iter().max().unwrap();
    Traffic { roster: encode(&rosters[0]).len(), down: most(down), up: most(up) }
}

#[test]
fn thousands_of_nodes_join_and_each_gets_little_but_the_roster() {
    for is_elastic in [false, true] {
        let [small, large] = [64, 4096].map(|size| join(size, is_elastic));
        println!(
            "of 4,096 nodes, each got at most {} bytes for a roster of {}, and sent {}",
            large.down, large.roster, large.up
        );
        // Only the digits of a few numbers grow.
        assert!(large.down - large.roster <= small.down - small.roster + 64);
        assert!(large.up <= small.up + 64);
        assert!(large.roster / 4096 <= small.roster / 64 + 16);
    }
}
