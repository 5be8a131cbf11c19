import { Readable } from 'node:stream'
import { nothing } from '../common/deadline'
import type { Body } from '../frames/body'
import { encodeValue } from '../values/encode'
import { releaseLent } from '../values/lend'
import { costOfItem } from './wire'

/** Where a stream's items go. Exactly one of `handleEnd` and `handleError` is called, unless it is stopped first. */
export interface ItemDestination {
  /** Throws if the item is too large. */
  sendItem(item: Body): void
  handleEnd(): void
  handleError(error: unknown): void
}

/** Ends a source early. Resolves when it has cleaned up, and never rejects. */
export async function closeSource(source: AsyncIterable<unknown>, iterator?: AsyncIterator<unknown>): Promise<void> {
  // Its cleaning up is user code.
  await undefined
  try {
    // A Node stream's iterator ignores `return` before its first item, and while it waits for one.
    if (source instanceof Readable) source.on('error', nothing).destroy()
    await (iterator ?? source[Symbol.asyncIterator]()).return?.()
  } catch {
    // The call has its outcome already.
  }
}

/** Pulls a stream from its source, as fast as its reader gives credit. */
export class ItemSender {
  hasSent = false
  #credit = 0
  readonly #destination: ItemDestination
  readonly #source: AsyncIterable<unknown>
  #iterator: AsyncIterator<unknown> | undefined
  #hasStarted = false
  /** Set once nothing more is to be sent. It settles when the source has cleaned up. */
  #stopped: Promise<void> | undefined
  #wake = nothing

  constructor(source: AsyncIterable<unknown>, destination: ItemDestination) {
    this.#source = source
    this.#destination = destination
  }

  get credit(): number {
    return this.#credit
  }

  setCredit(credit: number): void {
    this.#credit = credit
    this.#wake()
    if (this.#hasStarted) return
    this.#hasStarted = true
    // The source is user code, which must not run inside whatever has given the credit.
    queueMicrotask(() => void this.#run())
  }

  /** Resolves when the source has cleaned up. Never rejects. */
  stop(): Promise<void> {
    this.#stopped ??= closeSource(this.#source, this.#iterator)
    this.#wake()
    return this.#stopped
  }

  #open(): AsyncIterator<unknown> {
    this.#iterator ??= this.#source[Symbol.asyncIterator]()
    return this.#iterator
  }

  get #mustWait(): boolean {
    return this.#credit <= 0 && !this.#stopped
  }

  #creditOrStop(): Promise<void> {
    return new Promise((resolve) => {
      this.#wake = resolve
    })
  }

  async #run(): Promise<void> {
    try {
      while (!this.#stopped) {
        const { done, value } = await this.#open().next()
        if (this.#stopped) return releaseLent(value)
        if (done) {
          this.#stopped = Promise.resolve()
          return this.#destination.handleEnd()
        }
        const item = encodeValue(value, 'item')
        // A call that is to be tried again has no credit until it has a connection.
        while (this.#mustWait) {
          item.copyBorrowed()
          await this.#creditOrStop()
        }
        this.#send(item)
        while (this.#mustWait) await this.#creditOrStop()
      }
    } catch (error) {
      if (!this.#stopped) this.#destination.handleError(error)
    }
  }

  #send(item: Body): void {
    try {
      if (this.#stopped) return
      this.hasSent = true
      this.#credit -= costOfItem(item.length)
      this.#destination.sendItem(item)
    } finally {
      item.release()
    }
  }
}
