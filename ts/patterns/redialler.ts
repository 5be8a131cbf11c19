// Keeps one peer connected: dials it, and dials again with backoff whenever that fails or its connection is over.
import type { Connection } from '../api/connection'
import type { ConnectionState } from '../api/connection-state'
import { dialSettings } from '../api/settings'
import type { AddressParts, DialSettings } from '../binding'
import { nothing } from '../common/deadline'
import { after, type Cancel, nextIteration } from '../common/timers'
import type { PatternOptions } from './options'

const FIRST_BACKOFF_MS = 20
const LONGEST_BACKOFF_MS = 1000
/** Failures that last until a person acts: another version, another secret, or addresses of several peers. */
const LASTING_CODES = ['ERR_PROTOCOL', 'ERR_AUTH', 'ERR_INVALID_ARG_VALUE']

export interface DialHandler {
  handleConnection(connection: Connection, state: ConnectionState): void
  handleDialError(error: Error): void
}

export class Redialler {
  readonly #addresses: (string | AddressParts)[]
  readonly #options: PatternOptions
  readonly #handler: DialHandler
  /** The caller's `retry` and `timeoutMs` are for the first dial alone. */
  #dialling: DialSettings
  readonly #stop = new AbortController()
  #warnedOf: string | undefined
  #backoffMs = FIRST_BACKOFF_MS
  #cancelTimer: Cancel = nothing

  constructor(addresses: (string | AddressParts)[], options: PatternOptions, handler: DialHandler) {
    this.#addresses = addresses
    this.#options = options
    this.#handler = handler
    this.#dialling = dialSettings(options.options)
  }

  async dial(): Promise<void> {
    const { manager, settings } = this.#options
    const [{ signal }, dialling] = [this.#stop, this.#dialling]
    this.#dialling = { localHost: dialling.localHost }
    try {
      const dial = { addresses: this.#addresses, settings, dialling, signal, keepsAlive: false }
      const [connection, state] = await manager.dial(dial)
      this.#warnedOf = undefined
      if (signal.aborted) connection.destroy()
      else this.#handler.handleConnection(connection, state)
    } catch (error) {
      if (signal.aborted) return
      this.redial()
      this.#handler.handleDialError(error as Error)
      // If the error rejects `connect`, this redialler has been stopped by then.
      nextIteration(() => this.#warnIfLasting(error as NodeJS.ErrnoException))
    }
  }

  /** Nobody awaits a redial, so its error would otherwise go unseen. */
  #warnIfLasting({ code = '', message }: NodeJS.ErrnoException): void {
    if (this.#stop.signal.aborted || !LASTING_CODES.includes(code) || message === this.#warnedOf) return
    this.#warnedOf = message
    process.emitWarning(`redialling in vain: ${message}`, { type: 'WeftWarning', code })
  }

  /** The peer has answered in earnest, so the next loss starts with a short wait. */
  resetBackoff(): void {
    this.#backoffMs = FIRST_BACKOFF_MS
  }

  redial(): void {
    if (this.#stop.signal.aborted) return
    // Jitter keeps a thousand clients from coming back all at once.
    this.#cancelTimer = after((this.#backoffMs * (1 + Math.random())) / 2, () => void this.dial(), false)
    this.#backoffMs = Math.min(2 * this.#backoffMs, LONGEST_BACKOFF_MS)
  }

  stop(): void {
    this.#cancelTimer()
    // With no reason, the signal would make a DOMException that nobody sees.
    this.#stop.abort(null)
  }
}
