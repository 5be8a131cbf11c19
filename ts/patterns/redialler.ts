// Dials one destination, and dials again with backoff whenever that fails or it is told to.
import type { Connection } from '../api/connection'
import type { ConnectionState } from '../api/connection-state'
import type { DialSettings } from '../binding'
import { nothing } from '../common/deadline'
import { after, type Cancel } from '../common/timers'
import type { CheckedRails, PatternOptions } from './options'

const FIRST_BACKOFF_MS = 20
const LONGEST_BACKOFF_MS = 1000

export interface DialHandler {
  handleConnection(connection: Connection, state: ConnectionState): void
  handleDialError(error: Error): void
}

export class Redialler {
  readonly #addresses: CheckedRails
  readonly #options: PatternOptions
  readonly #handler: DialHandler
  #dialling: DialSettings
  readonly #stop = new AbortController()
  #backoffMs = FIRST_BACKOFF_MS
  /** Set from when a dial is due until it has ended. */
  #cancelDial: Cancel | undefined

  /** The `retry` and `timeoutMs` of `dialling` are for the first dial alone. */
  constructor(addresses: CheckedRails, options: PatternOptions, dialling: DialSettings, handler: DialHandler) {
    this.#addresses = addresses
    this.#options = options
    this.#dialling = dialling
    this.#handler = handler
  }

  async dial(): Promise<void> {
    const { manager, settings } = this.#options
    const [{ signal }, dialling] = [this.#stop, this.#dialling]
    this.#dialling = { localHost: dialling.localHost, pinnedHost: dialling.pinnedHost }
    this.#cancelDial = nothing
    try {
      const dial = { addresses: this.#addresses, settings, dialling, signal, keepsAlive: false }
      const [connection, state] = await manager.dial(dial)
      this.#cancelDial = undefined
      if (signal.aborted) connection.destroy()
      else this.#handler.handleConnection(connection, state)
    } catch (error) {
      this.#cancelDial = undefined
      if (signal.aborted) return
      this.redial()
      this.#handler.handleDialError(error as Error)
    }
  }

  /** The peer has answered in earnest, so the next loss starts with a short wait. */
  resetBackoff(): void {
    this.#backoffMs = FIRST_BACKOFF_MS
  }

  /** Does nothing if a dial is due already. */
  redial(): void {
    if (this.#stop.signal.aborted || this.#cancelDial) return
    // Jitter keeps a thousand clients from coming back all at once.
    this.#cancelDial = after((this.#backoffMs * (1 + Math.random())) / 2, () => void this.dial(), false)
    this.#backoffMs = Math.min(2 * this.#backoffMs, LONGEST_BACKOFF_MS)
  }

  stop(): void {
    this.#cancelDial?.()
    // With no reason, the signal would make a DOMException that nobody sees.
    this.#stop.abort(null)
  }
}
