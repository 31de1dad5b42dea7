//! Random readers and writers, through several routes and spellings, checked against a register.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use porcupine_rs::{Model, Operation, check_operations};

use crate::support::{Client, Db, Forebay};

on_each_database!(a_seeded_run_is_linearizable);

const ROWS: usize = 3;
const CLIENTS: u64 = 6;
const ROUNDS: usize = 400;

#[derive(Clone)]
struct Register;

#[derive(Clone, Debug)]
enum Event {
    Read(i64),
    Set(i64),
    Swap { old: i64, new: i64 },
    IncrementedTo(i64),
}

impl Model for Register {
    type State = i64;
    type Op = Event;
    type Metadata = ();

    fn init() -> i64 {
        0
    }

    fn step(&state: &i64, event: &Event) -> (bool, i64) {
        match *event {
            Event::Read(value) => (value == state, state),
            Event::Set(new) => (true, new),
            Event::Swap { old, new } => (old == state, new),
            Event::IncrementedTo(new) => (new == state + 1, new),
        }
    }
}

fn operation(call_time: i64, return_time: i64, op: Event) -> Operation<Register> {
    Operation { client_id: None, call_time, return_time, op, metadata: None }
}

#[test]
fn the_checker_rejects_a_stale_read() {
    let history = |read_at| [operation(0, 2, Event::Set(1)), operation(read_at, 4, Event::Read(0))];
    assert!(check_operations(&history(1)));
    assert!(!check_operations(&history(3)));
}

const ROUTES: &str = r#"
    [[route]]
    key = "table:{id}"
    table = "t"
    columns = ["n"]
    writes = "through"
    bloom = true
    [[route]]
    key = "keyed:{id}"
    read = "SELECT n FROM t WHERE id = :id"
    write = "UPDATE t SET n = :value WHERE id = :id"
    incr = "UPDATE t SET n = n + :delta WHERE id = :id"
    depends = { t = "keyed:{id}" }
    [[route]]
    key = "whole:{id}"
    read = "SELECT n FROM t WHERE id = :id"
"#;

fn run_client(
    mut client: Client,
    seed: u64,
    clock: &AtomicI64,
) -> Vec<(usize, Operation<Register>)> {
    let (mut random, mut history) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..ROUNDS {
        let (row, kind, new) = (random.usize(..ROWS), random.u8(..20), random.i64(..1 << 40));
        let route = ["table", "keyed", "whole"][random.usize(..if kind < 4 { 2 } else { 3 })];
        let key = format!("{route}:{}{row}", if random.u8(..8) == 0 { "0" } else { "" });
        let commands = match kind {
            0 => vec![format!("SET {key} {new}")],
            1 => vec![format!("GETSET {key} {new}")],
            2 | 3 => vec![format!("INCR {key}")],
            4 => vec![format!("FOREBAY.EVICT {key}")],
            _ => vec![format!("GET {key}"); random.usize(1..3)],
        };
        let called = clock.fetch_add(1, SeqCst);
        let replies = client.pipeline(&commands);
        let returned = clock.fetch_add(1, SeqCst);
        for reply in replies {
            let number = || reply.parse().unwrap_or_else(|_| panic!("{commands:?}: {reply}"));
            let event = match kind {
                0 if reply == "OK" => Event::Set(new),
                1 => Event::Swap { old: number(), new },
                2 | 3 => Event::IncrementedTo(number()),
                4 => continue,
                _ => Event::Read(number()),
            };
            history.push((row, operation(called, returned, event)));
        }
    }
    history
}

fn a_seeded_run_is_linearizable(db: Db) {
    let seed = std::env::var("FOREBAY_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    db.run("CREATE TABLE t (id INT PRIMARY KEY, n BIGINT); INSERT INTO t VALUES (0, 0), (1, 0), (2, 0)");
    let (forebay, clock) =
        (&Forebay::following(&db, &format!("changes = 'auto'\n{ROUTES}")), &AtomicI64::new(0));
    let history: Vec<_> = std::thread::scope(|scope| {
        let spawn = |client| {
            scope.spawn(move || run_client(forebay.client(), seed * CLIENTS + client, clock))
        };
        let clients: Vec<_> = (0..CLIENTS).map(spawn).collect();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    for row in 0..ROWS {
        let mut events: Vec<_> =
            history.iter().filter(|it| it.0 == row).map(|it| it.1.clone()).collect();
        let stored = db.run(&format!("SELECT n FROM t WHERE id = {row}")).parse().unwrap();
        events.push(operation(i64::MAX - 1, i64::MAX, Event::Read(stored)));
        assert!(check_operations(&events), "row {row}, seed {seed}");
    }
    assert!(forebay.client().stat("local_hits") > 100, "the cache took part");
}
