//! The demo, and the example configurations.

use std::path::Path;
use std::process::Stdio;

use crate::support::{Db, Forebay};

on_each_database!(the_example_configuration_fits_its_schema);

fn the_example_configuration_fits_its_schema(db: Db) {
    let example = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("config")
        .join(db.pick(["sqlite", "postgres", "mysql"]));
    db.run(&std::fs::read_to_string(example.with_extension("sql")).unwrap());
    let mut check = Forebay::command();
    check.args(["check", "--config"]).arg(example.with_extension("toml"));
    let output =
        check.env("DATABASE_URL", &db.url).env("FOREBAY_PASSWORD", "secret").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_relative_sqlite_path_starts_at_the_configuration() {
    let db = Db::sqlite();
    assert!(crate::support::check(&db, "[database]\nurl = 'sqlite://test.db'").is_ok());
    let error = crate::support::check(&db, "[database]\nurl = 'sqlite://missing.db'").unwrap_err();
    assert!(
        error.contains("cannot connect") && !db.directory.path().join("missing.db").exists(),
        "{error}"
    );
}

#[test]
fn everything_that_the_demo_suggests_works_and_it_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = Forebay::command();
    command
        .args(["demo", "--listen", "127.0.0.1:0"])
        .env("TMPDIR", scratch.path())
        .stdout(Stdio::null());
    let mut demo = Forebay::spawn(&mut command);
    let mut client = demo.client();
    for line in include_str!("../../src/cli/demo/tour.txt").lines() {
        let reply = client.call(line.split('#').next().unwrap());
        assert!(!reply.starts_with('!'), "{line}: {reply}");
    }
    client.expect(
        r#"
        GET user:1 => {"id":1,"name":"Ada","email":"customer1@example.com"}
        HGET product:1 stock => 97
        INCR visits => 1
        EXPIRE visits 100 => 1
        DEL visits greeting => 2
    "#,
    );
    demo.process.signal("INT");
    assert!(demo.process.0.wait().unwrap().success());
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 0);
}
