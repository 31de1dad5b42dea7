PRAGMA journal_mode = WAL; -- so that reads go on during a write
CREATE TABLE posts (
    slug TEXT PRIMARY KEY,
    title TEXT NOT NULL,
    meta TEXT,
    views INTEGER NOT NULL DEFAULT 0
);
