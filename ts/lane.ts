// Packs records straight into the open send page. See `Lane` in `outbox.rs`, and `record.rs` for the layout.
import type { Description } from './binding'
import type { Driver } from './driver'
import { LARGE_MESSAGE } from './landings'
import { RESOLVED } from './observed'

const CURSOR = 0
const LIMIT = 1
const ARMED = 2
/** x86 keeps stores in order by itself, and `Atomics.store` would cost a third of a small send. */
const ORDERS_STORES = process.arch === 'x64'
/** V8 would look `set` up afresh for each message. */
const copy = Uint8Array.prototype.set
const NO_MEMORY = new ArrayBuffer(16)

export class Lane {
  /** What a `send` that was written here returns. It is pending while the event loop is owed a pass. */
  written: Promise<void> = RESOLVED
  readonly #driver: Driver
  readonly #id: number
  readonly #longestMessage: number
  #state: Int32Array
  #bytes: Uint8Array
  #words: Int32Array
  /** Negative while it is closed. */
  #longest = -1

  constructor(driver: Driver, id: number, { maxMessageSize, sendsFromSharedPool }: Description) {
    this.#driver = driver
    this.#id = id
    this.#longestMessage = Math.min(maxMessageSize, LARGE_MESSAGE - 1)
    const state = driver.core.lane(id)
    const pages = (state && ((sendsFromSharedPool && driver.sharedPages) || driver.core.pages(id))) ?? NO_MEMORY
    if (state && sendsFromSharedPool) driver.sharedPages = pages
    this.#state = new Int32Array(state ?? NO_MEMORY)
    this.#bytes = new Uint8Array(pages)
    this.#words = new Int32Array(pages)
    this.setOpen(true)
  }

  /** It is closed while messages must not overtake ones that wait. */
  setOpen(isOpen: boolean): void {
    this.#longest = isOpen ? this.#longestMessage : -1
  }

  /** The tag must fit 32 bits. Returns false if the message has to go through the addon. */
  write(data: Uint8Array, tag: number): boolean {
    const { length } = data
    if (length > this.#longest) return false
    const state = this.#state
    const at = state[CURSOR]
    const end = at + 8 + ((length + 7) & ~7)
    if (end > state[LIMIT]) return false
    const words = this.#words
    if ((length & 7) !== 0) {
      // Padding must not carry what the page held before.
      words[(end >> 2) - 2] = 0
      words[(end >> 2) - 1] = 0
    }
    words[at >> 2] = length
    words[(at >> 2) + 1] = tag
    // An empty view may be a detached one, which `set` refuses.
    if (length > 0) copy.call(this.#bytes, data, at + 8)
    if (ORDERS_STORES) state[CURSOR] = end
    else Atomics.store(state, CURSOR, end)
    if (state[ARMED] === 0) this.#kick()
    return true
  }

  #kick(): void {
    this.#driver.kick(this.#id)
    // A slow producer may never fill a page, and so never take the long way, which yields.
    if (this.written === RESOLVED && this.#driver.isOverdue()) this.#awaitPass()
  }

  #awaitPass(): void {
    this.written = new Promise((resolve) => {
      this.#driver.soon(() => {
        this.written = RESOLVED
        resolve()
      })
    })
  }

  /** Lets the pool be collected. */
  close(): void {
    this.#state = this.#words = new Int32Array(NO_MEMORY)
    this.#bytes = new Uint8Array(NO_MEMORY)
  }
}
