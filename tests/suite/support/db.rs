//! A database of a test's own, and direct SQL on it.

use std::process::{Command, Stdio};

use sqlx::{AssertSqlSafe, Connection, Executor, Row};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use super::{Process, eventually, free_port, server_address};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Sqlite,
    Postgres,
    MariaDb,
}

pub struct Db {
    pub engine: Engine,
    pub url: String,
    /// As `tests/start-server` calls it.
    pub kind: &'static str,
    /// A server that nobody else uses, and its port.
    server: Option<(Option<Process>, u16)>,
    options: Vec<String>,
    pub directory: TempDir,
}

/// One connection.
pub struct Sql {
    connection: AnyConnection,
    runtime: Runtime,
}

enum AnyConnection {
    Sqlite(sqlx::SqliteConnection),
    Postgres(sqlx::PgConnection),
    MySql(sqlx::MySqlConnection),
}

impl Db {
    fn new(engine: Engine) -> Db {
        let (kind, directory) =
            (["", "postgres", "mariadb"][engine as usize], TempDir::new().unwrap());
        Db { engine, url: String::new(), kind, server: None, options: Vec::new(), directory }
    }

    pub fn sqlite() -> Db {
        Db::sqlite_in(TempDir::new().unwrap())
    }

    pub fn sqlite_in(directory: TempDir) -> Db {
        let mut db = Db::new(Engine::Sqlite);
        db.directory = directory;
        let path = db.directory.path().join("test.db");
        std::fs::write(&path, "").unwrap();
        db.url = format!("sqlite://{}", path.display());
        db.run("PRAGMA journal_mode = WAL");
        db
    }

    pub fn postgres() -> Db {
        Db::new(Engine::Postgres).created_on(&server_address("FOREBAY_TEST_POSTGRES"))
    }

    pub fn mariadb() -> Db {
        Db::new(Engine::MariaDb).created_on(&server_address("FOREBAY_TEST_MARIADB"))
    }

    pub fn on_mysql() -> Db {
        let mut db = Db::new(Engine::MariaDb);
        db.kind = "mysql";
        db.created_on(&server_address("FOREBAY_TEST_MYSQL"))
    }

    fn created_on(mut self, server: &str) -> Db {
        let name = format!("test_{:016x}", fastrand::u64(..));
        eventually("the server is up", || Sql::open(server).is_ok());
        Sql::open(server).unwrap().run(&format!("CREATE DATABASE {name}"));
        self.url = format!("{server}/{name}");
        self
    }

    /// The same kind of database, on a server that this test may stop.
    pub fn on_its_own_server(&self) -> Db {
        self.on_a_server_with("")
    }

    pub fn on_a_server_with(&self, options: &str) -> Db {
        let mut db = Db::new(self.engine);
        db.kind = self.kind;
        db.started(options)
    }

    #[allow(dead_code, reason = "the benchmarks use it")]
    pub fn alone(engine: Engine) -> Db {
        if engine == Engine::Sqlite { Db::sqlite() } else { Db::new(engine).started("") }
    }

    fn started(self, options: &str) -> Db {
        let (mut db, port) = (self, free_port());
        db.server = Some((None, port));
        db.options = options.split_whitespace().map(Into::into).collect();
        db.start();
        let user = db.pick(["", "postgres://postgres", "mysql://root"]);
        db.created_on(&format!("{user}@127.0.0.1:{port}"))
    }

    pub fn start(&mut self) {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/start-server"));
        command.arg(self.kind).arg(self.directory.path());
        let (process, port) = self.server.as_mut().unwrap();
        *process = Some(Process::spawn(
            command
                .arg(port.to_string())
                .args(&self.options)
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        ));
    }

    /// At once, as in a crash.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.server.as_mut().and_then(|server| server.0.take()) {
            process.signal(self.pick(["", "QUIT", "KILL"]));
            _ = process.0.wait();
        }
    }

    /// For SQLite, PostgreSQL or MariaDB.
    pub fn pick<T: Copy>(&self, choices: [T; 3]) -> T {
        choices[self.engine as usize]
    }

    /// `FOREBAY_TEST_MARIADB` may name a MySQL server.
    pub fn is_mysql(&self) -> bool {
        self.engine == Engine::MariaDb && !self.run("SELECT VERSION()").contains("MariaDB")
    }

    /// As [`Self::pick`], with "" for a type that the server lacks.
    pub fn pick_type(&self, types: [&'static str; 3]) -> &'static str {
        Some(self.pick(types))
            .filter(|name| !(matches!(*name, "UUID" | "INET6") && self.is_mysql()))
            .unwrap_or("")
    }

    pub fn connect(&self) -> Sql {
        Sql::open(&self.url).unwrap()
    }

    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        self.connect().run(sql)
    }

    /// Makes the table of [`super::Forebay::with_users`], and returns its configuration.
    pub fn users(&self, settings: &str) -> String {
        self.run(
            "CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(20) UNIQUE, visits INT);
                  INSERT INTO users VALUES (1, 'Ada', 0), (2, 'Bob', 0)",
        );
        format!(
            "{settings}
            [database]
            url = '$URL'
            timeout = '30s'
            [[route]]
            key = 'user:{{id}}'
            table = 'users'
            format = 'hash'
            writes = 'through'
            deletes = true
            [[route]]
            key = 'name:{{id}}'
            table = 'users'
            columns = ['name']
            writes = 'through'
            inserts = true
            [[route]]
            key = 'seen:{{id}}'
            table = 'users'
            columns = ['name']
        "
        )
    }

    /// Fills `table (id, name)` with rows 1 to `count`, named `n1`, `n2`...
    pub fn fill(&self, table: &str, count: usize) {
        let digits = "(SELECT 0 AS d UNION ALL SELECT 1 UNION ALL SELECT 2 UNION ALL SELECT 3 UNION ALL SELECT 4 \
            UNION ALL SELECT 5 UNION ALL SELECT 6 UNION ALL SELECT 7 UNION ALL SELECT 8 UNION ALL SELECT 9)";
        let places = 0..count.ilog10() + 1;
        let sum: Vec<_> =
            places.clone().map(|at| format!("p{at}.d * {}", 10usize.pow(at))).collect();
        let from: Vec<_> = places.map(|at| format!("{digits} p{at}")).collect();
        let (sum, from) = (sum.join(" + "), from.join(", "));
        self.run(&format!(
            "INSERT INTO {table} (id, name) SELECT n, CONCAT('n', n) FROM (SELECT {sum} AS n FROM {from}) numbers \
             WHERE n BETWEEN 1 AND {count}"
        ));
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Sql {
    pub fn open(url: &str) -> sqlx::Result<Sql> {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let connection = runtime.block_on(async {
            sqlx::Result::<_>::Ok(match url.split(':').next() {
                Some("sqlite") => {
                    AnyConnection::Sqlite(sqlx::SqliteConnection::connect(url).await?)
                }
                Some("postgres") => {
                    AnyConnection::Postgres(sqlx::PgConnection::connect(url).await?)
                }
                _ => AnyConnection::MySql(sqlx::MySqlConnection::connect(url).await?),
            })
        })?;
        Ok(Sql { connection, runtime })
    }

    /// Rows are joined by `;` and their columns by `,`.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> String {
        match self.try_run(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{sql}: {error}"),
        }
    }

    pub fn try_run(&mut self, sql: &str) -> sqlx::Result<String> {
        macro_rules! rows {
            ($connection:expr) => {{
                let rows = self.runtime.block_on($connection.fetch_all(AssertSqlSafe(sql)))?;
                let rows = rows.iter().map(|row| {
                    let cell = |at| {
                        row.try_get_unchecked::<Option<String>, _>(at)
                            .unwrap()
                            .unwrap_or("NULL".into())
                    };
                    (0..row.len()).map(cell).collect::<Vec<_>>().join(",")
                });
                Ok(rows.collect::<Vec<_>>().join(";"))
            }};
        }
        match &mut self.connection {
            AnyConnection::Sqlite(connection) => rows!(connection),
            AnyConnection::Postgres(connection) => rows!(connection),
            AnyConnection::MySql(connection) => rows!(connection),
        }
    }
}
