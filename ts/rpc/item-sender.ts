import type { Body } from '../channels/body'
import { nothing } from '../common/deadline'
import { encodeValue } from '../values/encode'
import { Lender, releaseLent } from '../values/lend'
import { closeSource, isNodeStream, openSource, type Source } from './sources'
import { endTurn, takeTurn } from './turns'
import { costOfItem } from './wire'

/** Handing the turn on costs a promise and its microtasks, so a stream keeps the turn for a run of items. */
const ITEMS_IN_A_TURN = 64

/** Where a stream's items go. Exactly one of the three `handle` methods is called, unless the stream is stopped first. */
export interface ItemDestination {
  /** Throws if the item is too large. */
  sendItem(item: Body): void
  /** Only for a destination that allows no debt, when the credit is too little for the item. Throws as `sendItem` does. */
  askForCredit?(item: Body): void
  /** Returns a promise if the next item must not be made until the connection has room for it. */
  untilRoom?(): Promise<void> | undefined
  /** Returns a promise if the next item must wait for the event loop to run. */
  pause(): Promise<void> | undefined
  handleEnd(): void
  /** The source has thrown. */
  handleError(error: unknown): void
  /** The source has given something that cannot be sent. */
  handleBadItem(error: unknown): void
}

/** Pulls a stream from its source, as fast as its reader gives credit, in the async context in which it was made. */
export class ItemSender {
  hasSent = false
  #credit = 0
  #hasAsked = false
  readonly #destination: ItemDestination
  readonly #source: Source
  readonly #lender = new Lender()
  #iterator: AsyncIterator<unknown> | undefined
  /** Set once nothing more is to be sent. It settles when the source has cleaned up. */
  #stopped: Promise<void> | undefined
  #wake = nothing

  constructor(source: Source, destination: ItemDestination) {
    this.#source = source
    this.#destination = destination
    // Until its iterator is in use, an error that a Node stream emits would end the process.
    if (isNodeStream(source)) source.on('error', (error) => (this.#iterator ? undefined : this.#handleError(error)))
    void this.#run()
  }

  addCredit(credit: number): void {
    this.#credit += credit
    this.#wake()
  }

  /** A call that is to be tried again has no credit until it has a connection. */
  restart(): void {
    this.#credit = 0
    this.#hasAsked = false
  }

  /** Resolves when the source has cleaned up. Never rejects. */
  stop(): Promise<void> {
    this.#stopped ??= closeSource(this.#source, this.#iterator).then(() => this.#lender.releaseUnsent(false))
    this.#wake()
    return this.#stopped
  }

  #lacks(credit: number): boolean {
    return this.#credit < credit && !this.#stopped
  }

  #creditOrStop(): Promise<void> {
    return new Promise((resolve) => {
      this.#wake = resolve
    })
  }

  #withoutTurn(wait: Promise<void>): Promise<void> {
    endTurn(this)
    return wait
  }

  readonly #pull = (): Promise<IteratorResult<unknown>> => {
    this.#iterator ??= openSource(this.#source)
    return this.#iterator.next()
  }

  async #run(): Promise<void> {
    try {
      for (let count = 1; ; count++) {
        while (this.#lacks(1)) await this.#withoutTurn(this.#creditOrStop())
        const room = this.#stopped ? undefined : this.#destination.untilRoom?.()
        if (room) await this.#withoutTurn(room)
        const turn = takeTurn(this)
        if (turn) await turn
        if (this.#stopped) return
        const item = this.#encode(await this.#lender.run(this.#pull))
        if (!item) return
        while (this.#destination.askForCredit && this.#lacks(costOfItem(item.length))) {
          this.#holdBack(item)
          await this.#withoutTurn(this.#creditOrStop())
        }
        this.#send(item)
        if (count % ITEMS_IN_A_TURN === 0) endTurn(this)
        const pause = this.#destination.pause()
        if (pause) await this.#withoutTurn(pause)
      }
    } catch (error) {
      this.#lender.releaseUnsent(true)
      this.#handleError(error)
    } finally {
      endTurn(this)
    }
  }

  #handleError(error: unknown): void {
    if (!this.#stopped) this.#destination.handleError(error)
  }

  /** Returns undefined if the stream is over. */
  #encode({ done, value }: IteratorResult<unknown>): Body | undefined {
    if (this.#stopped) {
      releaseLent(value)
    } else if (done) {
      this.#stopped = Promise.resolve()
      this.#lender.releaseUnsent(false)
      this.#destination.handleEnd()
    } else {
      try {
        return encodeValue(value, 'item')
      } catch (error) {
        this.#destination.handleBadItem(error)
      }
    }
    return undefined
  }

  #holdBack(item: Body): void {
    try {
      if (this.#credit > 0 && !this.#hasAsked) this.#destination.askForCredit?.(item)
      this.#hasAsked ||= this.#credit > 0
      item.copyBorrowed()
    } catch (error) {
      // The destination stops this sender, which ends the wait that follows.
      queueMicrotask(() => this.#destination.handleBadItem(error))
    }
  }

  #send(item: Body): void {
    try {
      if (this.#stopped) return
      this.hasSent = true
      this.#hasAsked = false
      this.#credit -= costOfItem(item.length)
      this.#destination.sendItem(item)
    } catch (error) {
      this.#destination.handleBadItem(error)
    } finally {
      item.release()
    }
  }
}
