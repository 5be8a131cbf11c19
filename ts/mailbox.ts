// Where the addon leaves the results of its hottest calls, so that it need not build objects. See `hot.rs`.

export const HAS_NEWS = 0
/** The last delivery taken. */
export const KIND = 1
export const LENGTH = 2
export const TAG = 3
export const CHARGE = 4
export const HAS_MORE = 5
/** Pairs of a connection's id and its notice bits. */
export const NOTICES = 8

export const NOTHING = 0
export const RECORDS = 1
export const PLACED = 3

export const READABLE = 1
export const WRITABLE = 2
export const STATUS = 4
export const REMOTE = 8
