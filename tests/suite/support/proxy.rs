//! The real binary.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use super::{Client, Db, Process, eventually};

pub struct Forebay {
    pub process: Process,
    pub address: SocketAddr,
    log: Arc<Mutex<String>>,
}

/// `settings` is TOML that follows the lines of `[database]`, or a whole file that has its own.
pub fn config_file(db: &Db, settings: &str) -> PathBuf {
    // Long, so that a busy machine fails no test.
    let database = "[database]\nurl = \"$URL\"\ntimeout = \"30s\"\n";
    let head = if settings.contains("[database]") { "" } else { database };
    let mut text = format!("listen = \"127.0.0.1:0\"\n{head}{settings}").replace("$URL", &db.url);
    // A feed evicts at times of its own, so a test must ask for one.
    if !text.contains("changes =") {
        text = text.replacen("[database]\n", "[database]\nchanges = 'off'\n", 1);
    }
    let path = db.directory.path().join(format!("{:x}.toml", fastrand::u64(..)));
    std::fs::write(&path, text).unwrap();
    path
}

/// What `forebay check` prints: its report, or its error.
pub fn check(db: &Db, settings: &str) -> Result<String, String> {
    subcommand("check", db, settings)
}

pub fn subcommand(words: &str, db: &Db, settings: &str) -> Result<String, String> {
    let output = Forebay::command()
        .args(words.split(' '))
        .arg("--config")
        .arg(config_file(db, settings))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

impl Forebay {
    /// `FOREBAY_TEST_PROGRAM` names another build.
    pub fn program() -> String {
        std::env::var("FOREBAY_TEST_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_forebay").into())
    }

    pub fn command() -> Command {
        Command::new(Forebay::program())
    }

    pub fn serve(db: &Db, settings: &str) -> Forebay {
        Forebay::spawn(
            Forebay::command().args(["serve", "--config"]).arg(config_file(db, settings)),
        )
    }

    /// Runs `setup --apply`, and serves once the feed is streaming.
    pub fn following(db: &Db, settings: &str) -> Forebay {
        subcommand("setup --apply", db, settings).unwrap();
        let forebay = Forebay::serve(db, settings);
        forebay.wait_for_feed("streaming");
        forebay
    }

    #[track_caller]
    pub fn wait_for_feed(&self, state: &str) {
        let mut client = self.client();
        eventually(state, || {
            let info = client.call("INFO forebay");
            info.contains(&format!("changes:{state}"))
                && (state != "streaming"
                    || info.contains("open_fences:0") && info.contains("breaker:closed"))
        });
    }

    pub fn peak_memory_bytes(&self) -> usize {
        self.status("VmHWM:") << 10
    }

    /// A number from the kernel's account of the process.
    pub fn status(&self, field: &str) -> usize {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.0.id())).unwrap();
        status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn spawn(command: &mut Command) -> Forebay {
        let mut process = Process::spawn(command.stderr(Stdio::piped()));
        let mut lines =
            BufReader::new(process.0.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut early = String::new();
        let address = lines.by_ref().find_map(|line| {
            early += &format!("{line}\n");
            line.split_once("listening address=")?.1.split(' ').next()?.parse().ok()
        });
        let address = address.unwrap_or_else(|| panic!("Forebay did not start:\n{early}"));
        let log = Arc::new(Mutex::new(early));
        let collected = log.clone();
        std::thread::spawn(move || {
            lines.for_each(|line| *collected.lock().unwrap() += &format!("{line}\n"))
        });
        Forebay { process, address, log }
    }

    /// In front of a SQLite table `users`, with `settings` at the top level. Its routes are
    /// `user:{id}`, a hash whose DEL deletes; `name:{id}`, which writes; and the read-only `seen:{id}`.
    pub fn with_users(settings: &str) -> (Forebay, Db) {
        let db = Db::sqlite();
        (Forebay::serve(&db, &db.users(settings)), db)
    }

    /// Puts a new configuration in its file, and says whether SIGHUP has taken it.
    pub fn reload(&self, db: &Db, settings: &str) -> bool {
        let arguments =
            std::fs::read_to_string(format!("/proc/{}/cmdline", self.process.0.id())).unwrap();
        std::fs::rename(config_file(db, settings), arguments.split('\0').nth(3).unwrap()).unwrap();
        let counts =
            || ["INFO reloaded", "is not reloaded"].map(|line| self.log().matches(line).count());
        let before = counts();
        self.process.signal("HUP");
        eventually("it has read the file", || counts() != before);
        counts()[0] > before[0]
    }

    pub fn client(&self) -> Client {
        Client::connect(self.address)
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }
}

impl Drop for Forebay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Forebay's log:\n{}", self.log());
        } else {
            assert!(!self.log().contains("panicked"), "{}", self.log());
        }
    }
}
